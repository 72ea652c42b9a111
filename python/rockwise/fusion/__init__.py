"""The front end of `@rw.fuse`: tracing to a graph, cutting it into segments, and scheduling each as a kernel."""
