"""The path that pickles of format 2 name."""

from skboost._llboost.heads.linear.probing import BorrowedLink

__all__ = ["BorrowedLink"]
