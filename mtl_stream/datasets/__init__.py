"""Data to try the method on: the paper's generator and NOAA's climate divisions."""

from mtl_stream.datasets.nclimdiv import read_nclimdiv
from mtl_stream.datasets.simulation import Simulation, simulate

__all__ = ["Simulation", "read_nclimdiv", "simulate"]
