"""The passes, one to a file. `pipeline` is the table that orders them."""

import rockwise.ir  # noqa: F401  (It loads MLIR, and has to be the first to.)
