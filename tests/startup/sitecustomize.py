"""For every Python that the tests start. Collecting garbage is a third of what importing torch or MLflow takes."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)  # the last hook to run, which spares the collections as the interpreter ends
