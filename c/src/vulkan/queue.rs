//! Takes the app's lock around each use of its queue. wgpu-hal has no hook for that, so it gets functions that
//! stand in for the only two with which it uses a queue. Two more keep it within Vulkan's rules.

use std::ffi::{CStr, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use ash::vk;

use crate::status::{Failure, Result};

/// The app's two callbacks, and their argument.
#[derive(Clone, Copy)]
pub struct QueueLock {
    pub lock: unsafe extern "C" fn(*mut c_void),
    pub unlock: unsafe extern "C" fn(*mut c_void),
    pub user_data: *mut c_void,
}

// SAFETY: the header says that any thread may call the callbacks, and the pointer is only handed to them.
unsafe impl Send for QueueLock {}

#[derive(Clone, Copy)]
struct SharedQueue {
    device: vk::Device,
    queue: vk::Queue,
    lock: Option<QueueLock>,
    submit: vk::PFN_vkQueueSubmit,
    wait_idle: vk::PFN_vkQueueWaitIdle,
    fence_status: vk::PFN_vkGetFenceStatus,
    create_set_layout: vk::PFN_vkCreateDescriptorSetLayout,
}

/// The queues that are adopted. Vulkan's signatures have no other place for their locks.
static QUEUES: Mutex<Vec<SharedQueue>> = Mutex::new(Vec::new());

fn queues() -> MutexGuard<'static, Vec<SharedQueue>> {
    QUEUES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn of_device(device: vk::Device) -> Option<SharedQueue> {
    queues().iter().find(|shared| shared.device == device).copied()
}

/// Without timeline semaphores, wgpu-hal can ask for a fence's status while another thread submits it, which Vulkan
/// forbids.
static FENCES: RwLock<()> = RwLock::new(());

/// Keeps a queue among the adopted ones.
pub struct Claim(vk::Queue);

impl Drop for Claim {
    fn drop(&mut self) {
        queues().retain(|shared| shared.queue != self.0);
    }
}

/// The device's functions, of which those on the queue take the lock while the claim lasts.
///
/// # Safety
///
/// `device` must come from `instance`, and have been created with this queue.
pub unsafe fn share(
    instance: &ash::Instance,
    device: vk::Device,
    family: u32,
    index: u32,
    lock: Option<QueueLock>,
) -> Result<(ash::Device, Claim)> {
    let function = |name: &CStr| match name.to_bytes() {
        b"vkQueueSubmit" => submit as vk::PFN_vkQueueSubmit as *const c_void,
        b"vkQueueWaitIdle" => wait_idle as vk::PFN_vkQueueWaitIdle as *const c_void,
        b"vkGetFenceStatus" => fence_status as vk::PFN_vkGetFenceStatus as *const c_void,
        b"vkCreateDescriptorSetLayout" => {
            create_set_layout as vk::PFN_vkCreateDescriptorSetLayout as *const c_void
        }
        // SAFETY: the caller vouches for the device.
        _ => unsafe { instance.get_device_proc_addr(device, name.as_ptr()) }
            .map_or(std::ptr::null(), |function| function as *const c_void),
    };
    // SAFETY: each function has the signature of its name, and the caller vouches for the device and the queue.
    let (plain, locking, queue) = unsafe {
        let plain = ash::Device::load(instance.fp_v1_0(), device);
        let queue = plain.get_device_queue(family, index);
        (plain, ash::Device::load_with(function, device), queue)
    };
    let mut queues = queues();
    if queues.iter().any(|shared| shared.queue == queue) {
        return Err(Failure::argument(
            "the queue is adopted already; use that NilgradDevice, or first free it and all that was made from it",
        ));
    }
    let functions = plain.fp_v1_0();
    queues.push(SharedQueue {
        device,
        queue,
        lock,
        submit: functions.queue_submit,
        wait_idle: functions.queue_wait_idle,
        fence_status: functions.get_fence_status,
        create_set_layout: functions.create_descriptor_set_layout,
    });
    Ok((locking, Claim(queue)))
}

fn locked(queue: vk::Queue, work: impl FnOnce(SharedQueue) -> vk::Result) -> vk::Result {
    let found = queues().iter().find(|shared| shared.queue == queue).copied();
    let Some(shared) = found else { return vk::Result::ERROR_DEVICE_LOST };
    let Some(QueueLock { lock, unlock, user_data }) = shared.lock else { return work(shared) };
    // SAFETY: by the header's contract, the callbacks can be called as long as the queue is adopted.
    unsafe { lock(user_data) };
    let outcome = work(shared);
    // SAFETY: likewise.
    unsafe { unlock(user_data) };
    outcome
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    batches: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    locked(queue, |shared| {
        let _alone = FENCES.write();
        // SAFETY: these are the arguments of the function that this one stands for.
        unsafe { (shared.submit)(queue, count, batches, fence) }
    })
}

unsafe extern "system" fn wait_idle(queue: vk::Queue) -> vk::Result {
    // SAFETY: this is the argument of the function that this one stands for.
    locked(queue, |shared| unsafe { (shared.wait_idle)(queue) })
}

unsafe extern "system" fn fence_status(device: vk::Device, fence: vk::Fence) -> vk::Result {
    let Some(shared) = of_device(device) else { return vk::Result::ERROR_DEVICE_LOST };
    let _between_submissions = FENCES.read();
    // SAFETY: these are the arguments of the function that this one stands for.
    unsafe { (shared.fence_status)(device, fence) }
}

/// wgpu-hal always chains the bindings' flags, which need Vulkan 1.2 or an extension. Without arrays of bindings they
/// are all empty, so this leaves them out.
unsafe extern "system" fn create_set_layout(
    device: vk::Device,
    info: *const vk::DescriptorSetLayoutCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    layout: *mut vk::DescriptorSetLayout,
) -> vk::Result {
    let Some(shared) = of_device(device) else { return vk::Result::ERROR_DEVICE_LOST };
    // SAFETY: these are the arguments of the function that this one stands for, with an empty chain.
    unsafe {
        let info = vk::DescriptorSetLayoutCreateInfo { p_next: std::ptr::null(), ..*info };
        (shared.create_set_layout)(device, &info, allocator, layout)
    }
}
