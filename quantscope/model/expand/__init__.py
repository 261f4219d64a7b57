"""Writes control flow, recurrent layers and fused operators as plain nodes, so that a scheme reaches inside them."""
