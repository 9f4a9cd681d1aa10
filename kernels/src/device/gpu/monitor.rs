//! What NVML, which comes with the driver, says of a card while it works.

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::Clock;

use super::GpuDevice;

/// Watches one card.
pub struct Monitor {
    nvml: Nvml,
    /// NVML counts cards in its own way, whatever `CUDA_VISIBLE_DEVICES` says.
    bus_id: String,
}

/// A card at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The clock of its multiprocessors.
    pub megahertz: u32,
    /// Whether heat or power holds that down. A clock that a user has locked is not throttled.
    pub is_throttled: bool,
}

impl GpuDevice {
    /// A monitor of this card, if NVML is there and knows it.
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

    /// The card now.
    pub fn read(&self) -> Option<Reading> {
        let slowdowns = ThrottleReasons::SW_POWER_CAP
            | ThrottleReasons::HW_SLOWDOWN
            | ThrottleReasons::SW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
        let card = self.nvml.device_by_pci_bus_id(self.bus_id.as_str()).ok()?;
        let is_throttled = card.current_throttle_reasons().ok()?.intersects(slowdowns);
        Some(Reading { megahertz: card.clock_info(Clock::SM).ok()?, is_throttled })
    }
}
