"""Majority rule: quorums, the council, repair and membership."""
