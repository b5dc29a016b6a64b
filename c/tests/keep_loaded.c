// Linked into each checked program. If Vulkan's loader unloaded a driver, what that keeps in its globals would look leaked.
int dlclose(void *library) {
    (void)library;
    return 0;
}
