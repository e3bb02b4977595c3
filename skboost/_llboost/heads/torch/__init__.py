"""The parts of ``skboost.nn``, which needs torch."""
