"""The simulator: the shipped node code in virtual time, with faults."""
