"""Imported ahead of Paddle, so that its absence gives an error with the cure."""

from paddle_moe_ops._build.binding import paddle_folder

paddle_folder()
