"""The loop, and the objects that hooks receive. It needs only torch, transformers and pluggy."""
