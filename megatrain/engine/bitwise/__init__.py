"""`--bitwise`: the same weights, bit for bit, on any number of data-parallel ranks and at any ZeRO stage.

A micro-batch's gradient is the same on whichever rank computes it. What differs is the order in which those gradients
are added. So each is rounded to whole multiples of a power of two, and added as integers, whose sum has no order.
"""
