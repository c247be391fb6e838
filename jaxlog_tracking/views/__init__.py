"""Drawing runs for people: in a terminal, as a plot, and as a web page. Nothing here needs JAX.

The numbers come from `analysis`, and the diagnosis from `health`.
"""
