#!/usr/bin/env python3
"""Starts fusel-prepare, whose modules are beside this file. The command is a link to it."""

from fusel_prepare import start

if __name__ == "__main__":
    start()
