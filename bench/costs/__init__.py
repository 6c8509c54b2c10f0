"""The parts of `make bench`, which bench/overhead.py runs."""
