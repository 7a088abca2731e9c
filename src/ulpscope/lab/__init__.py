"""What scenarios share: parameters, presets, links, exports, scripts and wording."""
