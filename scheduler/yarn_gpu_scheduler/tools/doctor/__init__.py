"""`yarn-gpu doctor`: what in a cluster would keep jobs from running, and how to fix it."""
