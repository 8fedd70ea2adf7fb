"""Turns the API's messages into text, charts and files for people."""
