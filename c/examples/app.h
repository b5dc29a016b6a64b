// The part of an app that has nothing to do with nilgrad: a Vulkan device, a queue and buffers.
#ifndef APP_H
#define APP_H

#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#define VK_CHECK(call) app_check((call), #call)

typedef struct App {
    VkInstance instance;
    VkPhysicalDevice gpu;
    // The latest version that both the instance and the GPU have.
    uint32_t version;
    VkDeviceQueueCreateInfo queue_info;
    VkDeviceCreateInfo device_info;
    VkDevice device;
    VkQueue queue;
    VkCommandPool pool;
} App;

typedef struct AppBuffer {
    VkBuffer buffer;
    VkDeviceSize size;
    VkBufferUsageFlags usage;
    VkDeviceMemory memory;
    // NULL unless the host can see the buffer.
    float *mapped;
} AppBuffer;

static inline void app_fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static inline void app_check(VkResult result, const char *call) {
    if (result >= VK_SUCCESS) return;
    fprintf(stderr, "%s gave %d\n", call, result);
    exit(1);
}

// Makes the instance, and chooses the first GPU.
static inline void app_start(App *app, uint32_t version) {
    VkApplicationInfo about = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = version};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &about};
    VK_CHECK(vkCreateInstance(&info, NULL, &app->instance));
    uint32_t count = 1;
    VK_CHECK(vkEnumeratePhysicalDevices(app->instance, &count, &app->gpu));
    if (count == 0) app_fail("Vulkan has no GPU");
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(app->gpu, &properties);
    app->version = properties.apiVersion < version ? properties.apiVersion : version;
}

// Makes the device, with one queue for graphics and compute. `features` is a chain of Vulkan's structs, or NULL.
static inline void app_open_device(App *app, const void *features) {
    VkQueueFamilyProperties families[16];
    uint32_t count = 16;
    vkGetPhysicalDeviceQueueFamilyProperties(app->gpu, &count, families);
    const VkQueueFlags needed = VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT;
    uint32_t family = 0;
    while (family < count && (families[family].queueFlags & needed) != needed) family++;
    if (family == count) app_fail("the GPU has no queue for graphics and compute");

    static const float priority = 1;
    app->queue_info = (VkDeviceQueueCreateInfo){
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueFamilyIndex = family,
        .queueCount = 1,
        .pQueuePriorities = &priority,
    };
    app->device_info = (VkDeviceCreateInfo){
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = features,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &app->queue_info,
    };
    VK_CHECK(vkCreateDevice(app->gpu, &app->device_info, NULL, &app->device));
    vkGetDeviceQueue(app->device, family, 0, &app->queue);
    VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family};
    VK_CHECK(vkCreateCommandPool(app->device, &pool, NULL, &app->pool));
}

static inline void app_stop(App *app) {
    vkDestroyCommandPool(app->device, app->pool, NULL);
    vkDestroyDevice(app->device, NULL);
    vkDestroyInstance(app->instance, NULL);
}

#define APP_ON_DEVICE VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
#define APP_MAPPED (VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)

// A buffer to copy from and to. `place` is APP_ON_DEVICE or APP_MAPPED.
static inline AppBuffer app_buffer(const App *app, VkDeviceSize size, VkMemoryPropertyFlags place) {
    AppBuffer made = {.size = size, .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size, .usage = made.usage};
    VK_CHECK(vkCreateBuffer(app->device, &info, NULL, &made.buffer));

    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(app->device, made.buffer, &needs);
    VkPhysicalDeviceMemoryProperties memory;
    vkGetPhysicalDeviceMemoryProperties(app->gpu, &memory);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) || (memory.memoryTypes[type].propertyFlags & place) != place) {
        if (++type == memory.memoryTypeCount) app_fail("the GPU has no suitable memory");
    }
    VkMemoryAllocateInfo allocation = {
        .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
        .allocationSize = needs.size,
        .memoryTypeIndex = type,
    };
    VK_CHECK(vkAllocateMemory(app->device, &allocation, NULL, &made.memory));
    VK_CHECK(vkBindBufferMemory(app->device, made.buffer, made.memory, 0));
    if (place == APP_MAPPED) {
        void *mapped;
        VK_CHECK(vkMapMemory(app->device, made.memory, 0, size, 0, &mapped));
        made.mapped = mapped;
    }
    return made;
}

static inline void app_destroy_buffer(const App *app, AppBuffer buffer) {
    vkDestroyBuffer(app->device, buffer.buffer, NULL);
    vkFreeMemory(app->device, buffer.memory, NULL);
}

// A command buffer that copies bytes, and can be submitted again and again.
static inline VkCommandBuffer app_record_copy(const App *app, VkBuffer from, VkBuffer to, VkBufferCopy bytes) {
    VkCommandBufferAllocateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
        .commandPool = app->pool,
        .commandBufferCount = 1,
    };
    VkCommandBuffer commands;
    VK_CHECK(vkAllocateCommandBuffers(app->device, &info, &commands));
    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VK_CHECK(vkBeginCommandBuffer(commands, &begin));
    vkCmdCopyBuffer(commands, from, to, 1, &bytes);
    VK_CHECK(vkEndCommandBuffer(commands));
    return commands;
}

static inline void app_submit(const App *app, VkCommandBuffer commands, VkFence fence) {
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    VK_CHECK(vkQueueSubmit(app->queue, 1, &info, fence));
}

#endif
