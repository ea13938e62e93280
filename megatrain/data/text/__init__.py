"""Text corpora: from files to Megatron's indexed datasets, and from those to packed samples."""
