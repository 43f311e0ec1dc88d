def count_characters(text):
    return len(text)
