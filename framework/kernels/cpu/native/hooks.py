def compile_hook(hook):
    return None
