"""Mixtures of experts: the router, the experts' queues, and the grouped products that run them."""
