"""The archs for tests that are too slow to run on all."""

import rockwise as rw

# Each of these has the features and the matrix instructions of the arch that it names.
RELATIVES = {**dict.fromkeys(["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"], "gfx1100"), "gfx1200": "gfx1201"}
MAIN_ARCHS = [arch for arch in rw.archs() if arch not in RELATIVES]
