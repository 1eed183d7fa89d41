"""Builds in a fresh folder. setuptools never empties ./build, so a wheel built there after a
``git pull`` would also hold every module that has since been moved or deleted."""

from tempfile import TemporaryDirectory

from setuptools import setup

with TemporaryDirectory() as folder:
    setup(options={"build": {"build_base": folder}})
