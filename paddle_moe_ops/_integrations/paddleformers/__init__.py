"""What knows PaddleFormers' models. Importing this does not import PaddleFormers."""
