"""The parts of service_load.py."""
