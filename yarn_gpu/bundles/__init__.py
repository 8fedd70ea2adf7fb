"""Packs and unpacks what a job brings along: its code and its environment."""
