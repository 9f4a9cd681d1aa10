//! Reads a GPU's clock and throttling from NVML, which comes with the driver.

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::Clock;

use super::GpuDevice;

/// Watches one GPU.
pub struct Monitor {
    nvml: Nvml,
    /// NVML counts GPUs in its own way, whatever `CUDA_VISIBLE_DEVICES` says.
    bus_id: String,
}

/// A GPU at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The SM clock.
    pub megahertz: u32,
    /// Whether heat or power holds that down. A clock that a user has locked is not throttled.
    pub is_throttled: bool,
}

impl GpuDevice {
    /// A monitor of this GPU, if NVML is there and knows it.
    pub fn monitor(&self) -> Option<Monitor> {
        let bus_id = self.description.bus_id.clone()?;
        Some(Monitor { nvml: Nvml::init().ok()?, bus_id }).filter(|monitor| monitor.read().is_some())
    }
}

impl Monitor {
    /// Such as `550.54.15`.
    pub fn driver_release(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    /// Reads the GPU's current state.
    pub fn read(&self) -> Option<Reading> {
        let slowdowns = ThrottleReasons::SW_POWER_CAP
            | ThrottleReasons::HW_SLOWDOWN
            | ThrottleReasons::SW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
        let gpu = self.nvml.device_by_pci_bus_id(self.bus_id.as_str()).ok()?;
        let is_throttled = gpu.current_throttle_reasons().ok()?.intersects(slowdowns);
        Some(Reading { megahertz: gpu.clock_info(Clock::SM).ok()?, is_throttled })
    }
}
