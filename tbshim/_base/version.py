"""The version of tbshim. The package's metadata takes it from here."""

VERSION = "0.3.0"
