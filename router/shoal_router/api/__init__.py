"""The public APIs. Each one only translates: its wire format to a Request, and Events back."""
