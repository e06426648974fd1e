"""What Treadle's packages share: flags, errors, the host's limits and atomic output. Not a public interface."""

__version__ = "0.1.0"
