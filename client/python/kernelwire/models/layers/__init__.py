"""The parts that families of language models share."""
