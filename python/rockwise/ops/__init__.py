"""The tensor functions. Each runs at once on arrays, as a small fusion, or joins the graph inside `@rw.fuse`."""
