"""What a model keeps of past tokens: keys and values, in rows or pages, and recurrent states."""
