"""From records to documents: the tokenizer seam and the record formats."""
