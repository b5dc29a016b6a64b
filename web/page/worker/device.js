// The device that the page works on.

import { messageOf } from "../dom.js";
import { Device, version } from "../pkg/nilgrad.js";

/** @import { DeviceInfo } from "../pkg/nilgrad.js" */
/** @typedef {{ name: string, is_hardware: boolean, info?: DeviceInfo, error?: string }} Adapter */

const offered = async () => navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });

/** An adapter that is there and fails to open is an error, and no reason to use the CPU path. */
export const open = async () => ((await offered()) ? Device.gpu() : Device.cpu());

/** nilgrad's version, and the adapter that it runs on. */
export const setting = async () => ({ version: version(), adapter: await adapter() });

/** @returns {Promise<Adapter>} */
async function adapter() {
  const { vendor, architecture, description } = (await offered())?.info ?? {};
  const name = description || [vendor, architecture].filter(Boolean).join(" ");
  try {
    const { info } = await open();
    return { name: name || info.name, is_hardware: isHardware(info), info };
  } catch (error) {
    return { name: name || "this adapter", is_hardware: false, error: messageOf(error) };
  }
}

/** @param {DeviceInfo} info */
export const isHardware = (info) => info.backend !== "cpu" && info.class !== "software";
