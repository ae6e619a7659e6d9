"""Fills a net for serving, and keeps it fresh."""
