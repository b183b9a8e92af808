"""Boards, idles and spans in; segments out."""
