"""All code that imports Ray, apart from `sizing/calibrate.py`. `backend` has the interface that the driver uses."""
