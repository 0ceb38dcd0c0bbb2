"""The mthca driver. It reaches its card only through registers and DMA, as the one in Linux does."""
