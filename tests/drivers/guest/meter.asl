/* An ACPI power meter of the whole node.
 *
 * It always reads what its cap is set to, so writing power1_cap plants a power.
 * Powers are in milliwatts, and times in milliseconds.
 */
DefinitionBlock ("", "SSDT", 2, "MONEQ", "METER", 1)
{
    Device (\_SB.PMI0)
    {
        Name (_HID, "ACPI000D")
        Name (WNDW, 50)
        Name (DRAW, 100000)

        Method (_PMC)
        {
            Return (Package ()
            {
                0x05,                    // It measures, and has a cap.
                0, 0,                    // It gives milliwatts of input power.
                100000,                  // The accuracy, in thousandths of a percent
                1,                       // The time between samples
                1, 60000,                // The range of the averaging window
                0xFFFFFFFF,              // The hysteresis is not known.
                0xFFFFFFFF,              // The cap can be set.
                1000, 2000000,           // The range of the cap
                "planted", "0", "System" // The model, the serial number and the label
            })
        }

        Method (_PMD) { Return (Package () { \_SB }) }
        Method (_PMM) { Return (DRAW) }
        Method (_GAI) { Return (WNDW) }
        Method (_GHL) { Return (DRAW) }

        Method (_PAI, 1)
        {
            WNDW = Arg0
            Return (0)
        }

        Method (_SHL, 1)
        {
            DRAW = Arg0
            Return (0)
        }
    }
}
