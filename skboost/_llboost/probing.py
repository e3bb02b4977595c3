"""The path that pickles of format 1 name."""

from skboost._llboost.heads.linear.probing import BorrowedLink

__all__ = ["BorrowedLink"]
