"""Weeks of serving, learning and shipping, simulated: the traffic, our loop, and the usual ways to do without it."""
