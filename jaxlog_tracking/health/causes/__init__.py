"""The causes of a broken run, a small class each. `base.py` says what one is, and `diagnosis.py` lists them."""
