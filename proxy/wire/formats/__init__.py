"""One module for each wire format, listed in `proxy.wire.registry`.

`role_content` holds what OpenAI's and Anthropic's formats share, and `openai` what OpenAI's two share.
"""
