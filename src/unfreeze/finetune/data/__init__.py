"""Turns tables, texts, images and archives into examples. `reading` lists these modalities."""
