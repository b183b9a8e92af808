"""One recorder for each GPU. It reads the sensor, times spans and settles windows, and knows nothing of runs."""
