"""The model in format_2.trtc.xz, which was compiled and saved with no GPU on torch 2.14.

That file stands for the ones that users hold, so a change to the code never calls for a new one.
"""

from torch import nn

ROWS = {"min_shape": (2, 3), "opt_shape": (4, 3), "max_shape": (16, 3), "buckets": {0: [4, 8, 16]}}


class Model(nn.Module):
    def forward(self, x, unread=None):
        return (x.sin() if x.shape[0] > 8 else x.cos()).T
