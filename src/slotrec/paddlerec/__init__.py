"""All that exists only for PaddleRec's users."""

from slotrec.paddlerec.models import is_paddle_code, stock_model

__all__ = ["is_paddle_code", "stock_model"]
