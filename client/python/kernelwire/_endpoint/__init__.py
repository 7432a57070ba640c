"""`python -m kernelwire`: a model behind OpenAI's API, by way of the stock gateway smg."""
