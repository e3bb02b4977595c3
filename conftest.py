import os

# scikit-learn's array API check needs this, and SciPy reads it on import.
os.environ["SCIPY_ARRAY_API"] = "1"
