"""The mathematics, written once over ``ee_control.arrays`` for every backend."""
