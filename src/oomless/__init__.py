"""Learn without a GPU whether, where and why a PyTorch script will run out of GPU memory.

A rehearsed script imports this package too, in the user's environment, so this file imports nothing.
"""
