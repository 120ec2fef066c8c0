"""What a spreadsheet makes of a cell."""


def is_formula(cell):
    """Tell whether a spreadsheet would compute the cell."""
    try:
        float(cell)
    except ValueError:
        return cell.lstrip().startswith(("=", "+", "-", "@"))
    return False
